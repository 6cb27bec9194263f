"""The example's manifest against the OpenAPI schemas of Kubernetes, which kubernetes-validate bundles."""

import pytest
import yaml
from installing import ROOT
from kubernetes_validate import utils as schemas

MANIFEST = (ROOT / "examples/kubernetes/job.yaml").read_text()


def validate(text, version):
    for resource in yaml.safe_load_all(text):
        schemas.validate(resource, version, strict=True)


@pytest.mark.parametrize("version", [schemas.all_versions()[0], schemas.latest_version()])
def test_the_manifest_fits_the_schema(version):
    validate(MANIFEST, version)


@pytest.mark.parametrize(
    ("right", "wrong", "complaint"),
    [
        ("publishNotReadyAddresses", "publishUnreadyAddresses", "publishUnreadyAddresses"),
        ("secretKeyRef", "secretRef", "secretRef"),
        ('value: "29500"', "value: 29500", "29500 is not of type"),
        ("- name: train\n", "- workingDir: /\n", "'name' is a required property"),
    ],
)
def test_a_planted_mistake_does_not(right, wrong, complaint):
    with pytest.raises(schemas.ValidationError) as caught:
        validate(MANIFEST.replace(right, wrong), schemas.latest_version())
    assert complaint in caught.value.message


def test_its_names_and_counts_agree():
    """No schema relates one field to another."""
    service, job = yaml.safe_load_all(MANIFEST)
    name, pod = job["metadata"]["name"], job["spec"]["template"]["spec"]
    variables = {variable["name"]: variable.get("value") for variable in pod["containers"][0]["env"]}
    assert service["spec"]["selector"] == {"job-name": name}
    assert pod["subdomain"] == service["metadata"]["name"]
    assert variables["MASTER_ADDR"] == f"{name}-0.{pod['subdomain']}"
    assert int(variables["WORLD_SIZE"]) == job["spec"]["completions"] == job["spec"]["parallelism"]
