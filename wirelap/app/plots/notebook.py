"""The figure that the public plots return."""

import io

from matplotlib.figure import Figure


class NotebookFigure(Figure):
    """A notebook shows a plain `Figure` only once pyplot has drawn something. This one, always."""

    def _repr_png_(self) -> bytes:
        self.savefig(content := io.BytesIO(), format="png")
        return content.getvalue()
