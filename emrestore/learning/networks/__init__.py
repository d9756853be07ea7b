"""Networks. In prediction, none depends on the tile it is given."""
