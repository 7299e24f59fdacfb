//! Runs the real engine and store on one thread, with a clock that the test moves and a folder in
//! place of the cgroup tree.
//!
//! Hooks come through the proxy or NRI, and they and the kernel's events come late, twice or never.
//! Any step, a crash included, can also fall in the middle of a reconcile: between its read, its
//! decision, its commit and its write. Sizes are powers of two, so that half of one size, which
//! the policy asks for, is often another size.

mod entries;
mod kernel;
mod node;
mod step;
mod tests;
