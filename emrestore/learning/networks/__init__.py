"""Networks. None normalises its features, so none depends on the tile it is given."""
