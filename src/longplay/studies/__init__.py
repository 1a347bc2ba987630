"""The experiment of Dragone, Mehrotra and Lalmas (2019), on any log."""
