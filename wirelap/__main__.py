"""`python -m wirelap`, for launchers such as `torchrun -m`."""

from wirelap.app.main import main

if __name__ == "__main__":
    main()
