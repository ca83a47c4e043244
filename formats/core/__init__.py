"""The contracts: tensor descriptors, their values, storages, and the bases of Readers and Writers."""
