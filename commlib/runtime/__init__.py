"""The Python half of the engine: deadlines, undoing, closing, requests and reports."""
