"""The web application that readers and the organizer use."""
