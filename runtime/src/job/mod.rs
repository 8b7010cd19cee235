//! How the ranks of a job find each other, and the messages between their hosts.

pub mod link;
pub mod rendezvous;
