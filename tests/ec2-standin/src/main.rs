use std::time::Duration;

use anyhow::Result;
use clap::Parser;
use saltern_ec2_standin::{IMAGE, StandIn};

/// A stand-in for the EC2 API, to try Saltern's ec2 provider with no account.
#[derive(Parser)]
struct Arguments {
    /// The port on loopback [default: a free one]
    #[arg(long, default_value_t = 0, hide_default_value = true)]
    port: u16,
    /// The Podman image that instances boot; without it, they are only records
    #[arg(long)]
    image: Option<String>,
}

fn main() -> Result<()> {
    let arguments = Arguments::parse();
    let stand_in = StandIn::start(arguments.port, arguments.image.as_deref())?;
    {
        let mut cloud = stand_in.cloud();
        (cloud.verbose, cloud.lag, cloud.transition) =
            (true, Duration::from_millis(500), Duration::from_secs(1));
    }
    println!("In the project's folder, in another terminal:\n");
    stand_in.environment().iter().for_each(|(name, value)| println!("export {name}={value}"));
    let host = stand_in.cloud().host_address();
    println!(
        "saltern set provider=ec2 ec2.region=us-east-1 ec2.instance_type=t3.small ec2.image={IMAGE} master.address={host}:4510"
    );
    if arguments.image.is_none() {
        println!("saltern set master.listen=127.0.0.1:4510\nsaltern up --no-wait");
    }
    println!("\nCtrl-C removes the instances and ends this.");
    Ok(tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?
        .block_on(tokio::signal::ctrl_c())?)
}
