"""A network and 50 instances on moto, by Saltern and by Terraform."""

import os
import socket

from rig import (
    MINION,
    SALTERN,
    TARGET,
    Saltern,
    free_port,
    peak_memory,
    row,
    run,
    timed,
    wait_until,
    write,
)

CLUSTER = f"""provider = "ec2"
master = {{ address = "198.51.100.1:4510", listen = "127.0.0.1:0", minion = "{MINION}" }}
pool.n.count = 50
[ec2]
region = "us-east-1"
image = "IMAGE"
instance_type = "m6i.large"
network = {{ cidr = "10.42.0.0/16", zones = ["us-east-1a"] }}
"""
MAIN = """provider "aws" {
  region = "us-east-1"
  skip_credentials_validation = true
  skip_metadata_api_check = true
  skip_requesting_account_id = true
}
resource "aws_vpc" "it" { cidr_block = "10.42.0.0/16" }
resource "aws_internet_gateway" "it" { vpc_id = aws_vpc.it.id }
resource "aws_security_group" "it" { vpc_id = aws_vpc.it.id }
resource "aws_subnet" "it" {
  vpc_id = aws_vpc.it.id
  cidr_block = "10.42.0.0/20"
}
resource "aws_route_table" "it" {
  vpc_id = aws_vpc.it.id
  route {
    cidr_block = "0.0.0.0/0"
    gateway_id = aws_internet_gateway.it.id
  }
}
resource "aws_route_table_association" "it" {
  subnet_id = aws_subnet.it.id
  route_table_id = aws_route_table.it.id
}
resource "aws_instance" "it" {
  count = 50
  ami = "IMAGE"
  instance_type = "m6i.large"
  subnet_id = aws_subnet.it.id
  vpc_security_group_ids = [aws_security_group.it.id]
}
"""


class Moto:
    def __init__(self, bench, name):
        port, self.log = free_port(), bench.folder / f"{name}.log"
        bench.start([TARGET / "moto/bin/moto_server", "-H", "127.0.0.1", "-p", port], self.log.name)
        wait_until(lambda: socket.socket().connect_ex(("127.0.0.1", port)) == 0)
        self.env = {
            key: value for key, value in os.environ.items() if not key.startswith("AWS_")
        } | {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
            "AWS_ACCESS_KEY_ID": "moto",
            "AWS_SECRET_ACCESS_KEY": "moto",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": "/dev/null",
            "AWS_SHARED_CREDENTIALS_FILE": "/dev/null",
            "CHECKPOINT_DISABLE": "1",
        }
        # This also has moto load its tables, which neither side should pay for.
        self.image = self.ask(
            "describe_images(Filters=[{'Name': 'name', 'Values': ['al2023-ami-2*x86_64']}])['Images'][0]['ImageId']"
        )

    def ask(self, call):
        script = f"import boto3; print(boto3.client('ec2', region_name='us-east-1').{call})"
        return run(TARGET / "moto/bin/python", "-c", script, env=self.env).strip()

    def measure(self, work, times):
        before = self.log.read_text().count("POST /")
        return timed(work, times), (self.log.read_text().count("POST /") - before) / times

    def check(self):
        assert self.ask("describe_instances()").count("'Name': 'running'") == 50
        assert "10.42.0.0/20" in self.ask("describe_subnets()")


def with_saltern(bench):
    server = Moto(bench, "ours")
    project = Saltern(bench, CLUSTER.replace("IMAGE", server.image), env=server.env)
    create = server.measure(lambda: project("up", "--yes", "--no-wait"), 1)
    server.check()
    # With no master running, the command line does all the work, and its memory is all there is.
    project("master", "stop")
    assert {it["action"] for it in project.json("plan")["actions"]} == {"unknown"}
    plan = server.measure(lambda: project("plan"), 5)
    return *create, *plan, peak_memory(SALTERN, "-C", project.folder, "plan", env=server.env)


def with_terraform(bench):
    server, folder = Moto(bench, "theirs"), bench.folder / "terraform"
    write(folder / "main.tf", MAIN.replace("IMAGE", server.image))
    terraform = [TARGET / "peers/terraform/bin/terraform", f"-chdir={folder}"]
    run(*terraform, "init", f"-plugin-dir={TARGET}/peers/terraform/plugins", env=server.env)
    create = server.measure(lambda: run(*terraform, "apply", "-auto-approve", env=server.env), 1)
    server.check()
    plan = server.measure(lambda: run(*terraform, "plan", "-detailed-exitcode", env=server.env), 1)
    return *create, *plan, peak_memory(*terraform, "plan", env=server.env)


def moto(bench):
    rows = [
        ("a network and 50 instances on moto", "10x", "s"),
        ("its calls", "5x", "calls"),
        ("a plan with nothing to do", "15x", "s"),
        ("its calls", "at most 15", "calls"),
        ("its memory", "10x", "MB"),
    ]
    ours, theirs = with_saltern(bench), with_terraform(bench) if bench.with_peers else [None] * 5
    for (label, target, unit), our, their in zip(rows, ours, theirs):
        row(label, our, their, "Terraform", target, unit)
