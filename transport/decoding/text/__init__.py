"""Line formats: dispatch, JSON lines, key-value lines and non-data lines."""
