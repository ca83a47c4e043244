"""One module for each feature, with its cases, inputs and peers. case.py describes them."""
