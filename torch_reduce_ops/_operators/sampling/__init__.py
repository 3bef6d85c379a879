"""The operator `sample`, which draws one index from each row of logits.

It uses the Gumbel-max trick: it adds noise to every logit, and returns the index of the largest sum. Each
logit's noise is a function of its row's seed, its row's position and its own index, and a maximum has no
order. So a draw depends on nothing else. docs/sampling.md has the formulas, and reference.py follows them.
"""
