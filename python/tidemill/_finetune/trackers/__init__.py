"""Where curves are drawn. TensorBoard is written directly; W&B and MLflow go through relay and worker."""
