//! Classifies IP addresses for `--allow-net public`.
//!
//! No block of IANA's special-purpose address registries is public. That includes the few that are globally reachable,
//! since they are anycast infrastructure that a local network may serve.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

/// Each entry is a network address and a prefix length.
const NON_PUBLIC_IPV4_BLOCKS: [(Ipv4Addr, u32); 19] = [
    (Ipv4Addr::new(0, 0, 0, 0), 8),        // "This network"
    (Ipv4Addr::new(10, 0, 0, 0), 8),       // Private use
    (Ipv4Addr::new(100, 64, 0, 0), 10),    // Carrier-grade NAT
    (Ipv4Addr::new(127, 0, 0, 0), 8),      // Loopback
    (Ipv4Addr::new(168, 63, 129, 16), 32), // Azure's host agent, which is local to each virtual machine
    (Ipv4Addr::new(169, 254, 0, 0), 16),   // Link-local, including cloud metadata services
    (Ipv4Addr::new(172, 16, 0, 0), 12),    // Private use
    (Ipv4Addr::new(192, 0, 0, 0), 24),     // IETF protocol assignments
    (Ipv4Addr::new(192, 0, 2, 0), 24),     // Documentation
    (Ipv4Addr::new(192, 31, 196, 0), 24),  // AS112
    (Ipv4Addr::new(192, 52, 193, 0), 24),  // Automatic multicast tunneling
    (Ipv4Addr::new(192, 88, 99, 0), 24),   // 6to4 relays
    (Ipv4Addr::new(192, 168, 0, 0), 16),   // Private use
    (Ipv4Addr::new(192, 175, 48, 0), 24),  // AS112
    (Ipv4Addr::new(198, 18, 0, 0), 15),    // Benchmarking
    (Ipv4Addr::new(198, 51, 100, 0), 24),  // Documentation
    (Ipv4Addr::new(203, 0, 113, 0), 24),   // Documentation
    (Ipv4Addr::new(224, 0, 0, 0), 4),      // Multicast
    (Ipv4Addr::new(240, 0, 0, 0), 4),      // Reserved, and broadcast
];

/// Excludes loopback, unique local, link-local, multicast, IPv4-compatible and local-use NAT64 addresses, among others.
const GLOBAL_UNICAST_BLOCK: (Ipv6Addr, u32) = (Ipv6Addr::new(0x2000, 0, 0, 0, 0, 0, 0, 0), 3);

/// The special-purpose blocks within `GLOBAL_UNICAST_BLOCK`, except 6to4.
const NON_PUBLIC_IPV6_BLOCKS: [(Ipv6Addr, u32); 4] = [
    (Ipv6Addr::new(0x2001, 0, 0, 0, 0, 0, 0, 0), 23), // IETF protocol assignments, including Teredo
    (Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 0), 32), // Documentation
    (Ipv6Addr::new(0x2620, 0x4f, 0x8000, 0, 0, 0, 0, 0), 48), // AS112
    (Ipv6Addr::new(0x3fff, 0, 0, 0, 0, 0, 0, 0), 20), // Documentation
];

pub fn is_public_address(address: IpAddr) -> bool {
    match address {
        IpAddr::V4(address) => is_public_ipv4(address),
        IpAddr::V6(address) => extract_ipv4(address).map_or_else(|| is_public_ipv6(address), is_public_ipv4),
    }
}

fn is_public_ipv4(address: Ipv4Addr) -> bool {
    let contains_address =
        |(network, length): (Ipv4Addr, u32)| (address.to_bits() ^ network.to_bits()).leading_zeros() >= length;
    !NON_PUBLIC_IPV4_BLOCKS.into_iter().any(contains_address)
}

fn is_public_ipv6(address: Ipv6Addr) -> bool {
    let contains_address =
        |(network, length): (Ipv6Addr, u32)| (address.to_bits() ^ network.to_bits()).leading_zeros() >= length;
    contains_address(GLOBAL_UNICAST_BLOCK) && !NON_PUBLIC_IPV6_BLOCKS.into_iter().any(contains_address)
}

/// Returns the IPv4 address that receives the packets of an IPv4-mapped, NAT64 or 6to4 address.
fn extract_ipv4(address: Ipv6Addr) -> Option<Ipv4Addr> {
    match address.segments() {
        [0, 0, 0, 0, 0, 0xffff, high, low] | [0x64, 0xff9b, 0, 0, 0, 0, high, low] | [0x2002, high, low, ..] => {
            Some(Ipv4Addr::from_bits(u32::from(high) << 16 | u32::from(low)))
        }
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn block_boundaries_are_exact() {
        // The first and the last address of a non-public range, with the public neighbors of the range around them.
        for line in [
            "- 0.0.0.0 0.255.255.255 1.0.0.0",
            "9.255.255.255 10.0.0.0 10.255.255.255 11.0.0.0",
            "100.63.255.255 100.64.0.0 100.127.255.255 100.128.0.0",
            "126.255.255.255 127.0.0.0 127.255.255.255 128.0.0.0",
            "168.63.129.15 168.63.129.16 168.63.129.16 168.63.129.17",
            "169.253.255.255 169.254.0.0 169.254.255.255 169.255.0.0",
            "172.15.255.255 172.16.0.0 172.31.255.255 172.32.0.0",
            "191.255.255.255 192.0.0.0 192.0.0.255 192.0.1.0",
            "192.0.1.255 192.0.2.0 192.0.2.255 192.0.3.0",
            "192.31.195.255 192.31.196.0 192.31.196.255 192.31.197.0",
            "192.52.192.255 192.52.193.0 192.52.193.255 192.52.194.0",
            "192.88.98.255 192.88.99.0 192.88.99.255 192.88.100.0",
            "192.167.255.255 192.168.0.0 192.168.255.255 192.169.0.0",
            "192.175.47.255 192.175.48.0 192.175.48.255 192.175.49.0",
            "198.17.255.255 198.18.0.0 198.19.255.255 198.20.0.0",
            "198.51.99.255 198.51.100.0 198.51.100.255 198.51.101.0",
            "203.0.112.255 203.0.113.0 203.0.113.255 203.0.114.0",
            "223.255.255.255 224.0.0.0 255.255.255.255 -",
            "- :: 1fff:ffff:: 2000::",
            "2000:ffff:: 2001:: 2001:1ff:ffff:: 2001:200::",
            "2001:db7:ffff:: 2001:db8:: 2001:db8:ffff:: 2001:db9::",
            "2620:4f:7fff:: 2620:4f:8000:: 2620:4f:8000:ffff:: 2620:4f:8001::",
            "3ffe:ffff:: 3fff:: 3fff:fff:ffff:: 3fff:1000::",
            "3fff:ffff:: 4000:: ffff:ffff:: -",
        ] {
            for (text, expected) in line.split(' ').zip([true, false, false, true]).filter(|(text, _)| *text != "-") {
                assert_eq!(is_public_address(text.parse().unwrap()), expected, "{text}");
            }
        }
    }

    #[test]
    fn special_purpose_ipv6_addresses_are_not_public() {
        let addresses = "::1 ::1.2.3.4 ::ffff:0:1.2.3.4 64:ff9b:1::1.2.3.4 100::1 100:0:0:1::1 2001::1.2.3.4 2001:2::1 \
            2001:20::1 5f00::1 fc00::1 fd00::1 fe80::1 fec0::1 ff02::1 ff0e::1";
        for text in addresses.split(' ') {
            assert!(!is_public_address(text.parse().unwrap()), "{text}");
        }
    }

    /// Half of the addresses are in or next to a non-public block.
    fn generate_ipv4() -> impl Strategy<Value = Ipv4Addr> {
        let near_block = (prop::sample::select(&NON_PUBLIC_IPV4_BLOCKS[..]), any::<u32>())
            .prop_map(|((network, length), bits)| network.to_bits() ^ (bits >> (length - 1)));
        prop_oneof![any::<u32>(), near_block].prop_map(Ipv4Addr::from_bits)
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 4096, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default()
        })]

        #[test]
        fn embedded_ipv4_address_decides(address in generate_ipv4(), suffix in 0..1_u128 << 80) {
            let bits = u128::from(address.to_bits());
            for embedding in [0xffff << 32 | bits, 0x64_ff9b << 96 | bits, 0x2002 << 112 | bits << 80 | suffix] {
                let embedding = Ipv6Addr::from_bits(embedding);
                prop_assert_eq!(is_public_address(embedding.into()), is_public_address(address.into()), "{}", embedding);
            }
        }

        #[test]
        fn addresses_that_std_classifies_as_local_are_not_public(ipv4 in generate_ipv4(), ipv6: Ipv6Addr) {
            let is_local = ipv4.is_private() || ipv4.is_loopback() || ipv4.is_link_local() || ipv4.is_multicast()
                || ipv4.is_documentation() || ipv4.is_broadcast() || ipv4.is_unspecified();
            prop_assert!(!(is_local && is_public_address(ipv4.into())), "{}", ipv4);
            let is_local = ipv6.is_unique_local() || ipv6.is_unicast_link_local() || ipv6.is_multicast();
            prop_assert!(!(is_local && is_public_address(ipv6.into())), "{}", ipv6);
        }
    }
}
