//! The cloud is the record: tags say whose each thing is, and which node an instance is.

use aws_sdk_ec2::types::{Filter, ResourceType, Tag, TagSpecification};
use saltern_plan::{Launch, Owner, Slot};

const CLUSTER: &str = "saltern:cluster";
const MASTER: &str = "saltern:master";
const POOL: &str = "saltern:pool";
const LAUNCH: &str = "saltern:launch";
/// A launch's indexes, such as `1-3,7`. An instance's launch index picks its own.
const NODES: &str = "saltern:nodes";

pub fn filter(name: &str, values: impl IntoIterator<Item = impl ToString>) -> Filter {
    Filter::builder()
        .name(name)
        .set_values(Some(values.into_iter().map(|value| value.to_string()).collect()))
        .build()
}

pub fn owned_by(owner: &Owner) -> Filter {
    filter(&format!("tag:{MASTER}"), [owner.master])
}

pub fn named_like(owner: &Owner) -> Filter {
    filter(&format!("tag:{CLUSTER}"), [&owner.cluster])
}

fn value<'a>(tags: &'a [Tag], key: &str) -> Option<&'a str> {
    tags.iter().find(|tag| tag.key() == Some(key))?.value()
}

/// Whatever a filter returned is checked again, since it may be about to be destroyed.
pub fn is_owned_by(tags: &[Tag], owner: &Owner) -> bool {
    value(tags, MASTER) == Some(&owner.master.to_string())
}

pub fn specification(
    kind: ResourceType,
    owner: &Owner,
    launch: Option<&Launch>,
) -> TagSpecification {
    let name =
        launch.map_or(owner.cluster.clone(), |launch| format!("{}-{}", owner.cluster, launch.pool));
    let own = launch.map(|launch| {
        [(POOL, launch.pool.clone()), (LAUNCH, launch.id.clone()), (NODES, ranges(&launch.indexes))]
    });
    let all =
        [("Name", name), (CLUSTER, owner.cluster.clone()), (MASTER, owner.master.to_string())]
            .into_iter()
            .chain(own.into_iter().flatten());
    let tags = all.map(|(key, value)| Tag::builder().key(key).value(value).build());
    TagSpecification::builder().resource_type(kind).set_tags(Some(tags.collect())).build()
}

/// The slot and the launch of an instance with these tags.
pub fn identify(tags: &[Tag], launch_index: usize) -> Option<(Slot, String)> {
    let pool = saltern_common::names::word(value(tags, POOL)?, "pool", "-", 48).ok()?.into_owned();
    Some((
        Slot { pool, index: nth(value(tags, NODES)?, launch_index)? },
        value(tags, LAUNCH)?.to_owned(),
    ))
}

fn ranges(indexes: &[u32]) -> String {
    let range = |run: &[u32]| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    };
    indexes.chunk_by(|a, b| a + 1 == *b).map(range).collect::<Vec<_>>().join(",")
}

fn nth(ranges: &str, place: usize) -> Option<u32> {
    let range = |text: &str| {
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        Some(first.parse::<u32>().ok()?..=last.parse().ok()?)
    };
    ranges.split(',').map(range).collect::<Option<Vec<_>>>()?.into_iter().flatten().nth(place)
}

#[test]
fn a_launch_index_picks_the_node() {
    let indexes = [1, 2, 3, 7, 9, 10];
    assert_eq!(ranges(&indexes), "1-3,7,9-10");
    assert_eq!((0..7).filter_map(|place| nth("1-3,7,9-10", place)).collect::<Vec<_>>(), indexes);
    assert_eq!(nth("1-x", 0), None);
}
