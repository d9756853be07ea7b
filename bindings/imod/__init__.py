"""IMOD's projects and conventions. Valid Python 3.8 on the base install, for Scipion too."""
