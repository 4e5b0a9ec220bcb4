"""A frozen model's scores of the data: a teacher's for distillation, or the reference's for DPO."""
