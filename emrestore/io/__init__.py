"""Files: volumes, models, pairing by name, and atomic writing."""
