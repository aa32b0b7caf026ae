//! Generating, hashing and sealing secrets. To seal a secret is to encrypt it so that only the
//! control service can read it.
//!
//! A client generates a new secret itself, and sends the cluster only its hash.

use allot_bus_schemas::{Refusal, Sealed};
use argon2::{
    Algorithm, Argon2, Params, Version,
    password_hash::{PasswordHasher, PasswordVerifier, phc::PasswordHash},
};
use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use nkeys::XKey;
use sha2::{Digest, Sha256};

/// Prefixes let a secret scanner recognise one that has leaked.
pub const CLIENT_SECRET: &str = "allot_secret_";
pub const JOIN_TOKEN: &str = "allot_join_";

/// What a sealed secret is for. The purpose is encrypted along with the secret, so that one kind
/// cannot be passed off as another.
#[derive(Clone, Copy)]
pub enum Purpose {
    ClientSecret,
    RefreshToken,
    /// The values of a credential, or of secret environment variables.
    Values,
}

impl Purpose {
    fn prefix(self) -> &'static str {
        match self {
            Self::ClientSecret => "client-secret:",
            Self::RefreshToken => "refresh-token:",
            Self::Values => "values:",
        }
    }
}

fn failed(what: &str, error: impl std::fmt::Display) -> Refusal {
    Refusal::invalid(format!("cannot {what}: {error}"))
}

fn random<const BYTES: usize>() -> Result<[u8; BYTES], Refusal> {
    let mut bytes = [0; BYTES];
    getrandom::fill(&mut bytes).map_err(|error| failed("get random numbers", error))?;
    Ok(bytes)
}

/// Returns the prefix followed by 256 random bits as 43 letters, digits, hyphens and underscores.
pub fn new_secret(prefix: &str) -> Result<String, Refusal> {
    Ok(format!("{prefix}{}", URL_SAFE_NO_PAD.encode(random::<32>()?)))
}

/// Hashes a secret from [`new_secret`]. A fast hash is safe only because such a secret cannot be
/// guessed.
pub fn hash_secret(secret: &str) -> String {
    hex::encode(Sha256::digest(secret))
}

/// Returns 96 random bits, in groups that are easy to type.
pub fn new_password() -> Result<String, Refusal> {
    Ok(random::<12>()?.chunks(3).map(hex::encode).collect::<Vec<_>>().join("-"))
}

/// Hashes with Argon2id, at the costs that `credentials::PASSWORD_HASH_PREFIX` states. It takes
/// tens of milliseconds.
pub fn hash_password(password: &str) -> Result<String, Refusal> {
    let params =
        Params::new(19_456, 2, 1, None).map_err(|error| failed("hash a password", error))?;
    let hash =
        Argon2::new(Algorithm::Argon2id, Version::V0x13, params).hash_password(password.as_bytes());
    Ok(hash.map_err(|error| failed("hash a password", error))?.to_string())
}

pub fn verify_password(password: &str, hash: &str) -> bool {
    PasswordHash::new(hash)
        .is_ok_and(|hash| Argon2::default().verify_password(password.as_bytes(), &hash).is_ok())
}

/// Encrypts a secret for the control service. `public_key` is the `sealingKey` in the cluster's
/// status.
pub fn seal(
    public_key: &str,
    purpose: Purpose,
    secret: impl AsRef<[u8]>,
) -> Result<Sealed, Refusal> {
    encrypt(public_key, &[purpose.prefix().as_bytes(), secret.as_ref()].concat())
}

fn encrypt(public_key: &str, contents: &[u8]) -> Result<Sealed, Refusal> {
    let sender = XKey::new();
    let data =
        XKey::from_public_key(public_key).and_then(|recipient| sender.seal(contents, &recipient));
    let data = data.map_err(|error| failed("seal the secret", error))?;
    Ok(Sealed { sender: sender.public_key(), data, recipient: public_key.to_owned() })
}

fn decrypt(key: &XKey, sealed: &Sealed) -> Option<Vec<u8>> {
    key.open(&sealed.data, &XKey::from_public_key(&sealed.sender).ok()?).ok()
}

/// Decrypts a secret. Returns `None` if it was sealed for another key or purpose.
pub fn unseal(key: &XKey, purpose: Purpose, sealed: &Sealed) -> Option<Vec<u8>> {
    Some(decrypt(key, sealed)?.strip_prefix(purpose.prefix().as_bytes())?.to_owned())
}

/// Seals the same secret, with the same purpose, for another key.
pub fn reseal(key: &XKey, sealed: &Sealed, public_key: &str) -> Option<Sealed> {
    encrypt(public_key, &decrypt(key, sealed)?).ok()
}

#[cfg(test)]
mod tests {
    use allot_bus_schemas::credentials::PASSWORD_HASH_PREFIX;

    use super::*;

    #[test]
    fn a_password_hash_has_the_stated_costs_and_matches_only_its_password() {
        let hash = hash_password("right").unwrap();
        assert!(hash.starts_with(PASSWORD_HASH_PREFIX), "{hash}");
        assert_eq!(
            ["right", "wrong"].map(|password| verify_password(password, &hash)),
            [true, false]
        );
    }

    #[test]
    fn a_sealed_secret_opens_only_with_its_key_and_for_its_purpose() {
        let key = XKey::new();
        let sealed = seal(&key.public_key(), Purpose::RefreshToken, "s").unwrap();
        assert_eq!(unseal(&key, Purpose::RefreshToken, &sealed).unwrap(), b"s");
        assert_eq!(unseal(&key, Purpose::ClientSecret, &sealed), None);
        assert_eq!(unseal(&XKey::new(), Purpose::RefreshToken, &sealed), None);
        for cut in 0..sealed.data.len() {
            let damaged = Sealed { data: sealed.data[..cut].to_vec(), ..sealed.clone() };
            assert_eq!(unseal(&key, Purpose::RefreshToken, &damaged), None);
        }
    }
}
