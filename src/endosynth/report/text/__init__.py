"""The sentences and labels of the reports."""
