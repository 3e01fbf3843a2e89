"""What stands behind `inferdiff.assert_agree`: the judge and its reference, without pytest and without a report."""
