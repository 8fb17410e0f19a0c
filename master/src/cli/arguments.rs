//! Commands and options. The doc comments are the help.

use std::path::PathBuf;

use clap::{Args, Parser, Subcommand, ValueEnum};
use saltern_common::values::{AbsPath, EnvName, Period};
use saltern_common::{Name, NodeId};
use saltern_compile::cluster::ShortName;
use saltern_compile::rules::Share;
use saltern_compile::target::Target;

use super::edit::Assignment;
use crate::control::NodeVerb;

const TARGETS: &str = "\
A target is a glob on IDs, a comma list, or PATH=GLOB (pool=worker, role=presto.*,
labels.env=prod, facts.os.family=debian), joined by `and`, `or`, `not` and brackets.";

/// Makes machines, configures them, and keeps them that way.
#[derive(Parser)]
#[command(name = "saltern", version, after_help = "Example:\n  saltern init && saltern up")]
pub struct Arguments {
    /// The project's folder [default: the current one]
    #[arg(short = 'C', global = true, value_name = "DIR", display_order = 100)]
    pub folder: Option<PathBuf>,
    /// Lay cluster.NAME.toml over cluster.toml, with a master and data of its own
    #[arg(long, global = true, env = "SALTERN_STACK", value_name = "NAME", display_order = 100)]
    pub stack: Option<ShortName>,
    /// Print one JSON document on standard output
    #[arg(long, global = true, display_order = 100)]
    pub json: bool,
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Write a working project
    #[command(after_help = "Example:\n  saltern -C analytics init presto")]
    Init {
        #[arg(default_value = "hello")]
        kind: ProjectKind,
    },
    /// Edit cluster.toml, keeping its comments
    #[command(
        after_help = "Examples:\n  saltern set workers=3\n  saltern set provider=ec2 ec2.region=eu-west-1"
    )]
    Set {
        /// A variable, or a key under pool, master, drift, outputs or a provider
        #[arg(required = true, value_name = "KEY=VALUE")]
        settings: Vec<Assignment>,
    },
    /// Find every mistake in the project, offline
    #[command(after_help = "Example:\n  saltern --stack prod check")]
    Check,
    /// Show what `up` would do
    #[command(after_help = "Examples:\n  saltern plan --exit-code\n  saltern plan --out grow.json")]
    Plan(Plan),
    /// Make the cluster and configure it, starting the master if none runs
    #[command(after_help = "Examples:\n  saltern up --yes\n  saltern up grow.json")]
    Up(Up),
    /// Remove all that `up` made, but for data volumes
    #[command(after_help = "Example:\n  saltern down --yes")]
    Down(Down),
    /// Stop, start, replace or remove one node's machine
    #[command(after_help = "Example:\n  saltern node replace worker-02")]
    Node(Node),
    /// Print what depends on what
    #[command(after_help = "Example:\n  saltern graph dot | dot -Tsvg > cluster.svg")]
    Graph {
        #[arg(default_value = "mermaid")]
        format: GraphFormat,
    },
    /// Make a cluster this master's, when its own master is lost
    #[command(after_help = "Example:\n  saltern take-over && saltern up")]
    TakeOver {
        /// Do not ask
        #[arg(long, short)]
        yes: bool,
    },
    /// List the nodes, with their health and drift
    #[command(after_help = "Example:\n  saltern status --refresh")]
    Status {
        #[arg(default_value = "*")]
        target: Target,
        /// Look at the nodes now, and change nothing
        #[arg(long)]
        refresh: bool,
        /// Keep the table up to date, until Ctrl-C
        #[arg(long, conflicts_with = "refresh")]
        watch: bool,
    },
    /// Print the project's outputs, or one of them
    #[command(after_help = "Example:\n  curl \"$(saltern output url)/v1/info\"")]
    Output { name: Option<String> },
    /// Push states to nodes
    #[command(after_help = format!("{TARGETS}\n\nExamples:\n  saltern apply pool=worker --dry-run\n  saltern apply --local motd.toml --var greeting=hello"))]
    Apply(Apply),
    /// List what has been applied, newest first
    #[command(after_help = "Example:\n  saltern history")]
    History,
    /// Roll the nodes' configuration back to an earlier revision
    #[command(after_help = "Examples:\n  saltern rollback --dry-run\n  saltern rollback 3f9a61c2")]
    Rollback(Rollback),
    /// Keep healing, drift repair and `up` off nodes for a while
    #[command(after_help = format!("{TARGETS}\n\nExample:\n  saltern hold worker-02 --for 2h"))]
    Hold {
        target: Target,
        /// For how long
        #[arg(long = "for", default_value = "2h", value_name = "TIME")]
        time: Period,
    },
    /// End a hold
    #[command(after_help = format!("{TARGETS}\n\nExample:\n  saltern release worker-02"))]
    Release { target: Target },
    /// Show the end of a service's log
    #[command(after_help = format!("{TARGETS}\n\nExample:\n  saltern logs pool=worker presto -f"))]
    Logs(Logs),
    /// See which nodes answer
    #[command(after_help = format!("{TARGETS}\n\nExample:\n  saltern ping 'worker-*'"))]
    Ping {
        #[arg(default_value = "*")]
        target: Target,
        /// How long to wait for an answer
        #[arg(long, default_value = "5s", value_name = "TIME")]
        timeout: Period,
    },
    /// Run a command on nodes
    #[command(after_help = format!("{TARGETS}\n\nExamples:\n  saltern run pool=worker -- 'df -h | tail -1'\n  saltern run '*' --batch 10% --max-failures 1 --script upgrade.sh"))]
    Run(Run),
    /// Copy files to nodes, or a file from each of them
    #[command(after_help = format!("{TARGETS}\n\nExamples:\n  saltern copy app.jar 'pool=worker:/opt/app/'\n  saltern copy 'web-*:/var/log/syslog' logs"))]
    Copy {
        /// A file or folder here, or TARGET:/PATH
        source: String,
        /// TARGET:/PATH, or a folder here that gets NODE/NAME
        destination: String,
        #[command(flatten)]
        pace: Pace,
    },
    /// Reboot nodes, and wait for them to return
    #[command(after_help = format!("{TARGETS}\n\nExample:\n  saltern reboot pool=worker --batch 1"))]
    Reboot {
        target: Target,
        /// How long a node may take to return
        #[arg(long, default_value = "10m", value_name = "TIME")]
        timeout: Period,
        /// Do not ask, though several nodes match
        #[arg(long, short)]
        yes: bool,
        #[command(flatten)]
        pace: Pace,
    },
    /// List the nodes that a target matches
    #[command(after_help = format!("{TARGETS}\n\nExample:\n  saltern nodes 'labels.env=prod and not role=db'"))]
    Nodes {
        #[arg(default_value = "*")]
        target: Target,
    },
    /// Set or remove labels, which targets and assignments can name
    #[command(after_help = format!("{TARGETS}\n\nExample:\n  saltern label 'web-*' env=prod --remove canary"))]
    Label {
        target: Target,
        #[arg(value_name = "KEY=VALUE", value_parser = label)]
        set: Vec<(String, String)>,
        /// A label to take off
        #[arg(long, value_name = "KEY")]
        remove: Vec<String>,
    },
    /// See what ran, follow it, or cancel it
    #[command(subcommand, after_help = "Example:\n  saltern job list --node web-01")]
    Job(JobCommand),
    /// Follow joins, losses, key requests and results; with --json, one to a line
    #[command(after_help = "Example:\n  saltern events --json")]
    Events,
    /// Let existing machines join with one line
    #[command(
        subcommand,
        after_help = "Example:\n  saltern token create --uses 5 --id 'web-*' --label env=prod"
    )]
    Token(TokenCommand),
    /// Show what nodes say about themselves
    #[command(after_help = format!("{TARGETS}\n\nExample:\n  saltern facts '*' os.version"))]
    Facts {
        #[arg(default_value = "*")]
        target: Target,
        /// Only this fact, or those under it
        path: Option<String>,
    },
    /// Show a node's variables, and where each was set
    #[command(after_help = "Example:\n  saltern vars worker-01")]
    Vars { node: NodeId },
    /// Show a node's compiled catalog
    #[command(after_help = "Example:\n  saltern render worker-01")]
    Render { node: NodeId },
    /// Decide which minions may connect
    #[command(subcommand, after_help = "Example:\n  saltern key accept web-01")]
    Key(KeyCommand),
    /// Keep encrypted values in secrets.toml
    #[command(
        subcommand,
        after_help = "Example:\n  saltern secret set tls_key --role web < key.pem"
    )]
    Secret(SecretCommand),
    /// Print a JSON Schema for editors
    #[command(after_help = "Example:\n  saltern schema state > state.schema.json")]
    Schema {
        /// Which kind of file [default: both, by name]
        file: Option<SchemaFile>,
    },
    /// Run the master in the foreground
    #[command(after_help = "Examples:\n  saltern master\n  saltern master stop")]
    Master {
        #[command(subcommand)]
        stop: Option<MasterCommand>,
        #[arg(long, hide = true)]
        background: bool,
    },
}

#[derive(Clone, Copy, ValueEnum)]
pub enum ProjectKind {
    /// Three small nodes, with nothing to download
    Hello,
    /// A PrestoDB coordinator and two workers
    Presto,
    /// DC/OS with three masters and four agents, on EC2
    Dcos,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum SchemaFile {
    Cluster,
    State,
}

#[derive(Subcommand)]
pub enum MasterCommand {
    /// Stop the master; nodes and their services keep running
    Stop,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum GraphFormat {
    Mermaid,
    Dot,
}

#[derive(Args)]
pub struct Plan {
    /// Exit with 3 if there is anything to do
    #[arg(long)]
    pub exit_code: bool,
    /// Save the plan, for `saltern up FILE`
    #[arg(long, value_name = "FILE")]
    pub out: Option<PathBuf>,
    /// Also delete the volumes that no node needs, with their data
    #[arg(long)]
    pub delete_data: bool,
}

#[derive(Args, Clone, Copy)]
pub struct Consent {
    /// Do not ask
    #[arg(long, short)]
    pub yes: bool,
    /// With --yes, also let it remove or replace things
    #[arg(long)]
    pub allow_destroy: bool,
}

#[derive(Args)]
pub struct Up {
    /// A saved plan, which is carried out with no question unless it is stale
    pub file: Option<PathBuf>,
    #[command(flatten)]
    pub consent: Consent,
    /// Also delete the volumes that no node needs, with their data
    #[arg(long, conflicts_with = "file")]
    pub delete_data: bool,
    /// Only make the machines: do not wait for their minions, or configure them
    #[arg(long, conflicts_with = "file")]
    pub no_wait: bool,
    /// Do not drain nodes before they are disturbed
    #[arg(long)]
    pub no_drain: bool,
}

#[derive(Args)]
pub struct Down {
    /// Do not ask
    #[arg(long, short)]
    pub yes: bool,
    /// Also delete the volumes, with their data
    #[arg(long)]
    pub delete_data: bool,
}

#[derive(Args)]
pub struct Node {
    #[arg(value_name = "ACTION")]
    pub verb: NodeVerb,
    pub name: NodeId,
    /// Do not ask
    #[arg(long, short)]
    pub yes: bool,
    /// Do not drain it, or wait for its role's other nodes to be healthy
    #[arg(long)]
    pub no_drain: bool,
    /// With `remove`, also delete its volumes, with their data
    #[arg(long)]
    pub delete_data: bool,
}

#[derive(Args)]
pub struct Rollback {
    /// The start of one in `saltern history` [default: the last other one that went well]
    pub revision: Option<String>,
    /// Show what would change, and change nothing
    #[arg(long)]
    pub dry_run: bool,
    /// Do not drain nodes before they are disturbed
    #[arg(long)]
    pub no_drain: bool,
}

#[derive(Args)]
pub struct Logs {
    pub target: Target,
    pub service: Name,
    /// Go on printing what comes, until Ctrl-C
    #[arg(long, short, conflicts_with = "json")]
    pub follow: bool,
    /// How many of the last lines to print
    #[arg(long, short = 'n', default_value_t = 50, value_name = "N")]
    pub lines: u32,
}

#[derive(Args)]
pub struct Apply {
    #[arg(default_value = "*", conflicts_with = "local")]
    pub target: Target,
    /// Only this state, whether or not it is one of the node's roles
    #[arg(long, value_name = "NAME", conflicts_with = "local")]
    pub state: Option<String>,
    /// Show what would change, and change nothing
    #[arg(long)]
    pub dry_run: bool,
    /// Do not drain nodes before they are disturbed
    #[arg(long, conflicts_with = "local")]
    pub no_drain: bool,
    /// With --dry-run, exit with 3 if anything would change
    #[arg(long, requires = "dry_run")]
    pub exit_code: bool,
    /// Apply again whenever a file of the project is saved
    #[arg(long, conflicts_with_all = ["local", "exit_code"])]
    pub watch: bool,
    /// Apply one state file to this machine, with no master
    #[arg(long, value_name = "FILE")]
    pub local: Option<PathBuf>,
    /// With --local, set a variable
    #[arg(long, value_name = "KEY=VALUE", requires = "local")]
    pub var: Vec<Assignment>,
    /// With --local, where to keep records [default: ~/.local/state/saltern]
    #[arg(long, value_name = "DIR", requires = "local")]
    pub data_dir: Option<PathBuf>,
}

#[derive(Subcommand)]
pub enum KeyCommand {
    /// List the keys that the master has seen
    List,
    /// Let pending keys in
    Accept(KeyChoice),
    /// Keep keys out until they are accepted or deleted
    Reject(KeyChoice),
    /// Forget keys, and cut their minions off at once
    Delete(KeyChoice),
    /// Print the master's own fingerprint, which minions pin
    Fingerprint,
}

#[derive(Args)]
pub struct KeyChoice {
    /// IDs, or globs on them
    #[arg(required = true, value_delimiter = ',', value_name = "ID")]
    pub globs: Vec<String>,
    /// Only the key whose fingerprint starts with these twelve or more digits
    #[arg(long, value_name = "FP")]
    pub fingerprint: Option<String>,
    /// Do not ask about the keys that a glob matches
    #[arg(long, short)]
    pub yes: bool,
}

#[derive(Subcommand)]
pub enum SecretCommand {
    /// Encrypt a value from standard input
    Set {
        name: String,
        /// Nodes with this role may read it; a glob, and may be repeated
        #[arg(long = "role", value_name = "ROLE")]
        roles: Vec<String>,
        /// The nodes of this pool may read it
        #[arg(long = "pool", value_name = "POOL")]
        pools: Vec<String>,
        /// The node with this ID may read it
        #[arg(long = "node", value_name = "ID")]
        nodes: Vec<String>,
    },
    /// List the secrets and who may read them
    List,
    /// Remove a secret
    Rm { name: String },
    /// Encrypt every secret again, to the recipients as they then are
    Rekey {
        /// An age public key to add
        #[arg(long, value_name = "KEY")]
        add: Vec<String>,
        /// An age public key to drop
        #[arg(long, value_name = "KEY")]
        remove: Vec<String>,
    },
    /// Print this copy's public key, making the key if there is none
    Recipient,
}

#[derive(Args)]
pub struct Run {
    pub target: Target,
    /// Kill the command, and all that it started, after this long
    #[arg(long, default_value = "10m", value_name = "TIME")]
    pub timeout: Period,
    /// Run as this user
    #[arg(long)]
    pub user: Option<Name>,
    /// Run in this folder [default: /]
    #[arg(long, value_name = "DIR")]
    pub cwd: Option<AbsPath>,
    /// Set an environment variable; may be repeated
    #[arg(long, value_name = "NAME=VALUE", value_parser = variable)]
    pub env: Vec<(EnvName, String)>,
    /// Give each node a copy of standard input
    #[arg(long)]
    pub stdin: bool,
    /// Run this local file, with what follows `--` as its arguments
    #[arg(long, value_name = "FILE")]
    pub script: Option<PathBuf>,
    #[command(flatten)]
    pub pace: Pace,
    #[command(flatten)]
    pub view: View,
    /// One argument goes to the shell; several are run as they are
    #[arg(last = true, required_unless_present = "script")]
    pub command: Vec<String>,
}

#[derive(Args)]
pub struct Pace {
    /// Have at most this many nodes at work at once
    #[arg(long, value_name = "N|P%")]
    pub batch: Option<Share>,
    /// Start no more nodes once this many have failed
    #[arg(long, value_name = "N", requires = "batch")]
    pub max_failures: Option<usize>,
    /// Print the job's ID, and do not wait for it
    #[arg(long = "async")]
    pub detach: bool,
}

#[derive(Args, Clone, Copy, Default)]
pub struct View {
    /// Print each line as it comes, with its node, and do not fold
    #[arg(long)]
    pub live: bool,
    /// Print a line of JSON for each node as it finishes, then one for the job
    #[arg(long, conflicts_with = "json")]
    pub jsonl: bool,
}

#[derive(Subcommand)]
pub enum JobCommand {
    /// List who ran what and when, newest first
    List {
        /// Only the jobs of this node
        #[arg(long, value_name = "ID")]
        node: Option<NodeId>,
        /// How many to list
        #[arg(long, default_value_t = 20, value_name = "N")]
        limit: u32,
    },
    /// Show a job's results so far
    Show {
        /// Its ID, or the start or end of that
        job: String,
    },
    /// Follow a job to its end
    Attach {
        /// Its ID, or the start or end of that
        job: String,
        #[command(flatten)]
        view: View,
    },
    /// Kill a job's commands, and start no more of its nodes
    Cancel {
        /// Its ID, or the start or end of that
        job: String,
    },
}

#[derive(Subcommand)]
pub enum TokenCommand {
    /// Print the line that installs and enrols a minion
    Create {
        /// How long it holds
        #[arg(long, default_value = "1h", value_name = "TIME")]
        expires: Period,
        /// How many machines it lets in
        #[arg(long, default_value_t = 1, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
        uses: u32,
        /// The IDs that they may have
        #[arg(long, default_value = "*", value_name = "GLOB")]
        id: String,
        /// A label that they get; may be repeated
        #[arg(long = "label", value_name = "KEY=VALUE", value_parser = label)]
        labels: Vec<(String, String)>,
        /// Their processor
        #[arg(long, default_value = std::env::consts::ARCH, value_parser = ["x86_64", "aarch64"])]
        arch: String,
    },
    /// List the tokens that still hold
    List,
    /// End a token, by its name in the list
    Revoke { name: String },
}

fn variable(text: &str) -> Result<(EnvName, String), String> {
    let (name, value) = text.split_once('=').ok_or("expected NAME=VALUE")?;
    Ok((name.parse()?, value.to_owned()))
}

/// Only what a target can name.
fn label(text: &str) -> Result<(String, String), String> {
    use saltern_common::names::word;
    let (key, value) = text.split_once('=').ok_or("expected KEY=VALUE")?;
    Ok((
        word(key.trim(), "label", "-", 63)?.into(),
        word(value.trim(), "value for a label", "-.:/@+", 200)?.into(),
    ))
}
