"""Which release of TensorRT takes what. `check` and the repairs both ask here."""
