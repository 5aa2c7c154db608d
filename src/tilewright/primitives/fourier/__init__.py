"""The fast Fourier transform."""
