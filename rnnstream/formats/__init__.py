"""Other people's models, as layers or a graph. No arithmetic of inference lives here."""
