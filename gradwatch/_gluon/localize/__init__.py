"""After a disagreement: which operator is wrong first, and which single change puts it right."""
