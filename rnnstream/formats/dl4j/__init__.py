"""The files that Deeplearning4j's ModelSerializer writes."""
