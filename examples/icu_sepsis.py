"""Find the best treatment policy in ICU-Sepsis, a model estimated from real patient records.

It needs the data: pip install --no-deps icu-sepsis
"""

import jax

import adpjax as adp

jax.config.update("jax_enable_x64", True)

sepsis = adp.problems.icu_sepsis()
best = adp.solve(sepsis.model)
clinicians = adp.evaluate_policy(sepsis.model, sepsis.clinicians)

print(sepsis.model)
print(f"Chance of survival, optimal policy: {sepsis.starts @ best.values:.4f}")
print(f"Chance of survival, clinicians:     {sepsis.starts @ clinicians.values:.2f}")
print(f"Error at most {max(best.error_bound, clinicians.error_bound):.0e}")
