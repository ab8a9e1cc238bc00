"""Models, their state, streams and pools. They check arguments and own memory."""
