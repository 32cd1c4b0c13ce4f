"""Keeps the tokens of an image in one step, where they attend to each other both ways."""

from chitu.scheduler.sequence import Sequence


def keep_images_whole(chunks: dict[Sequence, int]) -> None:
    """Ends each chunk before any image that it would cut.

    The first that this would leave empty takes its whole image instead, beyond the step's budget.
    """
    may_grow = True
    for seq, count in list(chunks.items()):
        start, end = seq.num_scheduled, seq.num_scheduled + count
        for image in seq.request.images:
            if not (image.bidirectional and image.start < end < image.end):
                continue
            if start < image.start:
                chunks[seq] = image.start - start
            elif may_grow:
                chunks[seq], may_grow = image.end - start, False
            else:
                del chunks[seq]
