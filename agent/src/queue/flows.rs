//! The flow schemas and priority levels that are in force. The built-in ones apply where the user
//! has defined none.

use std::sync::{Arc, LazyLock};

use cgwarden_model::policy::{
    Catalog, FlowSchema, Id, Kind, Loaded, Object, PriorityLevel, flow::Request,
};

use super::dealer::flow_hash;

/// The number of seats that the levels share. Each piece of running work takes one seat.
const SEATS: u64 = 10;
const CATCH_ALL: &str = "catch-all";

static BUILT_IN: LazyLock<Catalog> = LazyLock::new(|| {
    Catalog::default().reloaded(vec![Loaded::parse("", include_bytes!("flows.yaml"))]).0
});

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Flows {
    /// The schemas in the order in which they are matched, each with the index of its level.
    schemas: Vec<(Arc<str>, Arc<FlowSchema>, usize)>,
    /// The priority levels that at least one schema refers to.
    pub levels: Vec<Level>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Level {
    pub name: Arc<str>,
    pub config: PriorityLevel,
    pub seats: usize,
}

impl Flows {
    /// Builds the flows from a catalog. Also returns a warning for each schema that is skipped.
    pub fn new(catalog: &Catalog) -> (Self, Vec<String>) {
        let schemas_of = |catalog: &Catalog| -> Vec<_> {
            let schema = |(id, object): (&Id, &Object)| match object {
                Object::Schema(schema) => Some((Arc::clone(&id.name), Arc::clone(schema))),
                _ => None,
            };
            catalog.entries().map(|(id, entry)| (id, &entry.object)).filter_map(schema).collect()
        };
        let mut all = schemas_of(catalog);
        let is_replaced = !all.is_empty();
        all.extend(
            schemas_of(&BUILT_IN)
                .into_iter()
                .filter(|(name, _)| !is_replaced || &**name == CATCH_ALL),
        );
        // The sort is stable, so ties go by name, and the built-in catch-all is the very last.
        all.sort_by_key(|(_, schema)| schema.matching_precedence);

        let (mut flows, mut skipped) =
            (Self { schemas: Vec::new(), levels: Vec::new() }, Vec::new());
        for (name, schema) in all {
            let id = Id::new(Kind::Level, "", &schema.level.name);
            let Some(Object::Level(config)) = catalog.get(&id).or_else(|| BUILT_IN.get(&id)) else {
                skipped.push(format!("FlowSchema {name} is skipped, because there is no {id}"));
                continue;
            };
            let index =
                flows.levels.iter().position(|level| level.name == id.name).unwrap_or_else(|| {
                    flows.levels.push(Level { name: id.name, config: **config, seats: 0 });
                    flows.levels.len() - 1
                });
            flows.schemas.push((name, schema, index));
        }
        let total: u64 = flows.levels.iter().map(|level| u64::from(level.config.shares)).sum();
        for level in &mut flows.levels {
            // Every level gets at least one seat. Otherwise its work would never run.
            let seats = (SEATS * u64::from(level.config.shares)).div_ceil(total.max(1)).max(1);
            level.seats = seats.try_into().unwrap_or(1);
        }
        (flows, skipped)
    }

    /// Returns the index of a request's level, and a function that hashes its flow. The hash is
    /// only needed if the request has to be queued.
    pub fn classify(&self, request: &Request<'_>) -> (usize, impl FnOnce() -> u64) {
        let matching = self.schemas.iter().find(|(_, schema, _)| schema.matches(request));
        let (name, schema, level) = matching.expect("the catch-all matches everything");
        (*level, move || flow_hash(name, &schema.distinguisher(request)))
    }
}
