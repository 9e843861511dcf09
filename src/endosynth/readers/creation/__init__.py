"""Creating a reader study: sampling the images and removing cues to their origin."""
