"""The passes that remove Transposes by giving the operators between them another order of axes."""
