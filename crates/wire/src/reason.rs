//! Reason codes (MQTT 5, section 2.4).

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{PacketType, Qos};

/// An MQTT 5 reason code. It displays as its name in the specification.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Reason(pub u8);

macro_rules! reasons {
    ($($code:literal $constant:ident $name:literal in [$packets:pat];)*) => {
        impl Reason {
            $(
                #[doc = concat!($name, " (", stringify!($code), ").")]
                pub const $constant: Self = Self($code);
            )*

            fn name(self) -> &'static str {
                match self.0 {
                    $($code => $name,)*
                    _ => "Unknown reason",
                }
            }

            /// Whether the specification lets `packet` carry this code.
            pub fn is_allowed_in(self, packet: PacketType) -> bool {
                use PacketType::*;
                match (self.0, packet) {
                    $(($code, $packets) => true,)*
                    _ => false,
                }
            }
        }
    };
}

reasons! {
    0x00 SUCCESS "Success" in [_];
    0x01 GRANTED_QOS_1 "Granted QoS 1" in [SubAck];
    0x02 GRANTED_QOS_2 "Granted QoS 2" in [SubAck];
    0x04 DISCONNECT_WITH_WILL_MESSAGE "Disconnect with Will Message" in [Disconnect];
    0x10 NO_MATCHING_SUBSCRIBERS "No matching subscribers" in [PubAck | PubRec];
    0x11 NO_SUBSCRIPTION_EXISTED "No subscription existed" in [UnsubAck];
    0x18 CONTINUE_AUTHENTICATION "Continue authentication" in [Auth];
    0x19 REAUTHENTICATE "Re-authenticate" in [Auth];
    0x80 UNSPECIFIED_ERROR "Unspecified error"
        in [ConnAck | PubAck | PubRec | SubAck | UnsubAck | Disconnect];
    0x81 MALFORMED_PACKET "Malformed Packet" in [ConnAck | Disconnect];
    0x82 PROTOCOL_ERROR "Protocol Error" in [ConnAck | Disconnect];
    0x83 IMPLEMENTATION_SPECIFIC_ERROR "Implementation specific error"
        in [ConnAck | PubAck | PubRec | SubAck | UnsubAck | Disconnect];
    0x84 UNSUPPORTED_PROTOCOL_VERSION "Unsupported Protocol Version" in [ConnAck];
    0x85 CLIENT_IDENTIFIER_NOT_VALID "Client Identifier not valid" in [ConnAck];
    0x86 BAD_USER_NAME_OR_PASSWORD "Bad User Name or Password" in [ConnAck];
    0x87 NOT_AUTHORIZED "Not authorized"
        in [ConnAck | PubAck | PubRec | SubAck | UnsubAck | Disconnect];
    0x88 SERVER_UNAVAILABLE "Server unavailable" in [ConnAck];
    0x89 SERVER_BUSY "Server busy" in [ConnAck | Disconnect];
    0x8A BANNED "Banned" in [ConnAck];
    0x8B SERVER_SHUTTING_DOWN "Server shutting down" in [Disconnect];
    0x8C BAD_AUTHENTICATION_METHOD "Bad authentication method" in [ConnAck | Disconnect];
    0x8D KEEP_ALIVE_TIMEOUT "Keep Alive timeout" in [Disconnect];
    0x8E SESSION_TAKEN_OVER "Session taken over" in [Disconnect];
    0x8F TOPIC_FILTER_INVALID "Topic Filter invalid"
        in [SubAck | UnsubAck | Disconnect];
    0x90 TOPIC_NAME_INVALID "Topic Name invalid"
        in [ConnAck | PubAck | PubRec | Disconnect];
    0x91 PACKET_IDENTIFIER_IN_USE "Packet Identifier in use"
        in [PubAck | PubRec | SubAck | UnsubAck];
    0x92 PACKET_IDENTIFIER_NOT_FOUND "Packet Identifier not found" in [PubRel | PubComp];
    0x93 RECEIVE_MAXIMUM_EXCEEDED "Receive Maximum exceeded" in [Disconnect];
    0x94 TOPIC_ALIAS_INVALID "Topic Alias invalid" in [Disconnect];
    0x95 PACKET_TOO_LARGE "Packet too large" in [ConnAck | Disconnect];
    0x96 MESSAGE_RATE_TOO_HIGH "Message rate too high" in [Disconnect];
    0x97 QUOTA_EXCEEDED "Quota exceeded"
        in [ConnAck | PubAck | PubRec | SubAck | Disconnect];
    0x98 ADMINISTRATIVE_ACTION "Administrative action" in [Disconnect];
    0x99 PAYLOAD_FORMAT_INVALID "Payload format invalid"
        in [ConnAck | PubAck | PubRec | Disconnect];
    0x9A RETAIN_NOT_SUPPORTED "Retain not supported" in [ConnAck | Disconnect];
    0x9B QOS_NOT_SUPPORTED "QoS not supported" in [ConnAck | Disconnect];
    0x9C USE_ANOTHER_SERVER "Use another server" in [ConnAck | Disconnect];
    0x9D SERVER_MOVED "Server moved" in [ConnAck | Disconnect];
    0x9E SHARED_SUBSCRIPTIONS_NOT_SUPPORTED "Shared Subscriptions not supported" in [SubAck | Disconnect];
    0x9F CONNECTION_RATE_EXCEEDED "Connection rate exceeded" in [ConnAck | Disconnect];
    0xA0 MAXIMUM_CONNECT_TIME "Maximum connect time" in [Disconnect];
    0xA1 SUBSCRIPTION_IDENTIFIERS_NOT_SUPPORTED "Subscription Identifiers not supported" in [SubAck | Disconnect];
    0xA2 WILDCARD_SUBSCRIPTIONS_NOT_SUPPORTED "Wildcard Subscriptions not supported" in [SubAck | Disconnect];
}

impl Reason {
    /// What DISCONNECT calls success (0x00).
    pub const NORMAL_DISCONNECTION: Self = Self::SUCCESS;
    /// What SUBACK calls success (0x00).
    pub const GRANTED_QOS_0: Self = Self::SUCCESS;

    /// The SUBACK code that grants `qos`.
    pub const fn granted(qos: Qos) -> Self {
        Self(qos as u8)
    }

    /// Whether this code reports a failure.
    #[inline]
    pub const fn is_error(self) -> bool {
        self.0 >= 0x80
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.name())
    }
}

impl fmt::Debug for Reason {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "0x{:02X} {self}", self.0)
    }
}
