//! Renders the result of `get`.

use cgwarden_proto::admin::Container;

use super::table;

/// Renders a table of containers, with their ids cut to 12 characters.
pub fn containers(containers: &[Container], colour: bool) -> String {
    let row = |Container { namespace, pod, container, id, state, .. }| {
        [namespace, pod, container, id.chars().take(12).collect(), state]
    };
    table(
        ["NAMESPACE", "POD", "CONTAINER", "ID", "STATE"],
        containers.iter().cloned().map(row),
        colour,
    )
}
