"""What is known of the inputs of a matrix, by which its rounding errors are weighed."""

from typing import NamedTuple

from weightcast.formats.streaming.values import Values


class Importance(NamedTuple):
    """A tensor that has this in its marks gets its scales from the search, and not from the usual rounding.

    Each figure is a lazy node of F32, with one value for each column, in the order of the tensor as it is written. For
    a stack, it has such a row for each expert, or one row for them all. The figures are finite and not negative, and
    the search heeds only their ratios within a group of columns.
    """

    # The mean square of each column's input, or its sensitivity. Without it, all columns count alike.
    columns: Values | None = None
    # Whether `columns` was guessed or left out, and not measured. The search then also favours large weights.
    is_guess: bool = False
    # As `columns`, but each token counts by the mean square of its output's gradient, so that the errors of different
    # tensors can be compared. It serves to choose types, and the search does not read it.
    sensitivity: Values | None = None

    def of_expert(self, number: int, width: int) -> "Importance":
        """That of one matrix of a stack whose rows have this width."""
        from weightcast.formats.ops.quantization.figures import Figures

        columns, sensitivity = (
            each and Figures(each, width).row(number).values for each in (self.columns, self.sensitivity)
        )
        return self._replace(columns=columns, sensitivity=sensitivity)


# For a tensor that is searched although nothing is known of its inputs.
UNKNOWN = Importance(is_guess=True)
