"""The files beside the weights: which of them travel, from where, and the account of the rest."""
