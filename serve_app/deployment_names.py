"""The names of Stillup's Serve deployments. Serve adds a suffix where an application has two."""

ENGINE = "Stillup"  # With a list of models, each one's is this, a dash and the model's name.
INGRESS = "StillupIngress"


def is_ingress(deployment: str) -> bool:
    return deployment.startswith(INGRESS)


def is_engine(deployment: str) -> bool:
    return deployment.startswith(ENGINE) and not is_ingress(deployment)
