"""The MXNet Gluon backend."""
