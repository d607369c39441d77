"""Messages over any backend: matching, flow control, requests, deadlines and channels."""
