"""A Kubernetes cluster in namespaces, and an operator who follows the manual on it."""

from pathlib import Path

SOURCE = Path(__file__).resolve().parent.parent
CHECKOUT = SOURCE.parent.parent
# On a file system that only the lab sees, and that vanishes with it.
HOME = Path("/run/lab")
