"""A blinded reader study in the browser: can a clinician tell synthetic frames from real ones?"""

from endosynth.readers.analysis.analyze import analyze
from endosynth.readers.analysis.results import ReaderResults
from endosynth.readers.creation.create import create
from endosynth.readers.creation.results import CreatedStudy
from endosynth.readers.server.serve import serve

__all__ = ["CreatedStudy", "ReaderResults", "analyze", "create", "serve"]
