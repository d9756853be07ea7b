"""Methods. Each owns a network, draws batches and gives a loss to the one trainer."""
