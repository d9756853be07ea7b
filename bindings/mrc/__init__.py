"""MRC files as IMOD reads them. Valid Python 3.8 on the base install, for Scipion too."""
