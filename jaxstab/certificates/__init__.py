"""The certificate: the twins of one fit, and the bounds on its stability that they give."""
