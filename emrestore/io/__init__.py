"""Files: results, models and atomic writing."""
