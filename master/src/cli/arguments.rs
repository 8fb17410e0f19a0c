//! Commands and options. The doc comments are the help.

use std::path::PathBuf;

use clap::{Args, Parser, Subcommand, ValueEnum};
use saltern_common::NodeId;
use saltern_common::values::Period;
use saltern_compile::cluster::ShortName;
use saltern_compile::target::Target;

use super::edit::Assignment;

const TARGETS: &str = "\
A target is a glob on IDs, a comma list, or PATH=GLOB (pool=worker, role=presto.*,
facts.os.family=debian), joined by `and`, `or`, `not` and brackets.";

/// Makes machines, configures them, and keeps them that way.
#[derive(Parser)]
#[command(name = "saltern", version, after_help = "Example:\n  saltern init && saltern up")]
pub struct Arguments {
    /// The project's folder [default: the current one]
    #[arg(short = 'C', global = true, value_name = "DIR", display_order = 100)]
    pub folder: Option<PathBuf>,
    /// Lay cluster.NAME.toml over cluster.toml, with a master and data of its own
    #[arg(long, global = true, value_name = "NAME", display_order = 100)]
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
    #[command(after_help = "Example:\n  saltern plan --exit-code")]
    Plan {
        /// Exit with 3 if there is anything to do
        #[arg(long)]
        exit_code: bool,
    },
    /// Make the cluster and configure it, starting the master if none runs
    #[command(after_help = "Example:\n  saltern up --yes")]
    Up {
        /// Do not ask
        #[arg(long, short)]
        yes: bool,
        /// With --yes, also let it remove nodes
        #[arg(long)]
        allow_destroy: bool,
    },
    /// Remove all that `up` made
    #[command(after_help = "Example:\n  saltern down --yes")]
    Down {
        /// Do not ask
        #[arg(long, short)]
        yes: bool,
    },
    /// List the nodes, with their health and drift
    #[command(after_help = "Example:\n  saltern status --refresh")]
    Status {
        /// Look at every node now, and change nothing
        #[arg(long)]
        refresh: bool,
    },
    /// Print the project's outputs, or one of them
    #[command(after_help = "Example:\n  curl \"$(saltern output url)/v1/info\"")]
    Output { name: Option<String> },
    /// Push states to nodes
    #[command(after_help = format!("{TARGETS}\n\nExamples:\n  saltern apply pool=worker --dry-run\n  saltern apply --local motd.toml --var greeting=hello"))]
    Apply(Apply),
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
    #[command(after_help = format!("{TARGETS}\n\nExample:\n  saltern run pool=worker -- 'df -h | tail -1'"))]
    Run {
        target: Target,
        /// Kill the command, and all that it started, after this long
        #[arg(long, default_value = "10m", value_name = "TIME")]
        timeout: Period,
        /// One argument goes to the shell; several are run as they are
        #[arg(last = true, required = true)]
        command: Vec<String>,
    },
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
