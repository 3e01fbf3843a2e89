"""A fault in Outlines. It is no entry of the catalogue, which holds the faults whose detection is measured."""

from faults.planting import replacing


def mask_adds_the_size_of_its_batch(engine):
    from outlines.backends.outlines_core import OutlinesCoreLogitsProcessor

    def faulty(real, processor, rows, scores):
        return real(processor, rows, scores) + len(scores)

    replacing(OutlinesCoreLogitsProcessor, "_bias_logits_torch", faulty)(engine)
