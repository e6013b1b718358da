//! Black-box tests: each starts the real binary, and meets it only as a client or an operator can.

mod backlogs;
mod channels;
mod clients;
mod commands;
mod config;
mod connecting;
mod durability;
mod lifecycle;
mod limits;
mod malformed;
mod overload;
mod permissions;
mod qos;
mod retained;
mod rules;
mod sessions;
mod shared;
mod store;
mod subscriptions;
mod support;
mod sync;
mod tls;
mod tokens;
mod websocket;
mod wills;
