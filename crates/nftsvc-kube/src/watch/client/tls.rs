//! Which servers are trusted, and our own certificate, by Go's rules where rustls' differ.

use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{Resumption, verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{CryptoProvider, WebPkiSupportedAlgorithms, ring};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{CertificateError, ClientConfig, DigitallySignedStruct, RootCertStore};
use x509_cert::der::oid::db::rfc5280::{ANY_EXTENDED_KEY_USAGE, ID_KP_SERVER_AUTH};
use x509_cert::der::{Decode, Encode};
use x509_cert::ext::pkix::{BasicConstraints, ExtendedKeyUsage};
use x509_cert::{Certificate, TbsCertificate, Version};

use crate::watch::error::{About, Result};

/// In PEM.
#[derive(PartialEq)]
pub(super) struct Material {
    /// Without it, the machine's authorities are trusted.
    pub authority: Option<Vec<u8>>,
    pub is_insecure: bool,
    /// A certificate and its key.
    pub identity: Option<(Vec<u8>, Vec<u8>)>,
}

impl Material {
    pub fn config(&self) -> Result<ClientConfig> {
        #[allow(deprecated, reason = "the post-quantum provider is a large C build")]
        let provider = Arc::new(ring::default_provider());
        let verifier = Verifier {
            trust: (!self.is_insecure).then(|| self.trust()).transpose()?,
            algorithms: provider.signature_verification_algorithms,
        };
        let builder = ClientConfig::builder_with_provider(provider.clone())
            .with_safe_default_protocol_versions()?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(verifier));
        let mut config = match &self.identity {
            Some((chain, key)) => {
                let identity = SingleCertAndKey::from(identity(chain, key, &provider)?);
                builder.with_client_cert_resolver(Arc::new(identity))
            }
            None => builder.with_no_client_auth(),
        };
        config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
        // A resumed session would not check the certificate's dates again.
        config.resumption = Resumption::disabled();
        Ok(config)
    }

    fn trust(&self) -> Result<Trust> {
        let (listed, fault) = match &self.authority {
            Some(pem) => (
                certificates(pem),
                "certificate-authority: it has no certificate in PEM",
            ),
            None => (
                rustls_native_certs::load_native_certs().certs,
                "there is no certificate-authority, and the machine has none",
            ),
        };
        if listed.is_empty() {
            return Err(fault.into());
        }
        let mut signers = RootCertStore::empty();
        signers.add_parsable_certificates(listed.iter().filter(|it| may_sign(it)).cloned());
        Ok(Trust { listed, signers })
    }
}

fn certificates(pem: &[u8]) -> Vec<CertificateDer<'static>> {
    CertificateDer::pem_slice_iter(pem).flatten().collect()
}

fn fields(certificate: &CertificateDer<'_>) -> x509_cert::der::Result<TbsCertificate> {
    Ok(Certificate::from_der(certificate)?.tbs_certificate)
}

/// rustls lets any trusted certificate sign others, even a server's own.
fn may_sign(certificate: &CertificateDer<'_>) -> bool {
    // Old authorities break rules of encoding that this parser holds to and rustls' does not.
    let Ok(fields) = fields(certificate) else {
        return true;
    };
    match fields.get::<BasicConstraints>() {
        Ok(Some((_, constraints))) => constraints.ca,
        Ok(None) => fields.version == Version::V1,
        Err(_) => true,
    }
}

/// rustls' own check of the key refuses an X.509 v1 certificate, which the server accepts.
fn identity(chain: &[u8], key: &[u8], provider: &CryptoProvider) -> Result<CertifiedKey> {
    let chain = certificates(chain);
    let own = chain.first();
    let own = own.ok_or("client-certificate: it has no certificate in PEM")?;
    let key = PrivateKeyDer::from_pem_slice(key);
    let key = key.map_err(|_| "client-key: it has no unencrypted key in PEM")?;
    let key = provider.key_provider.load_private_key(key);
    let key =
        key.about("client-key: it must be RSA of 2048 to 4096 bits, P-256, P-384 or Ed25519")?;
    let certified = fields(own).and_then(|own| own.subject_public_key_info.to_der());
    if let (Ok(certified), Some(public)) = (certified, key.public_key())
        && certified != *public
    {
        return Err("client-key: it is not the key of the client certificate".into());
    }
    Ok(CertifiedKey::new(chain, key))
}

#[derive(Debug)]
struct Trust {
    listed: Vec<CertificateDer<'static>>,
    signers: RootCertStore,
}

#[derive(Debug)]
struct Verifier {
    /// `None` with `insecure-skip-tls-verify`.
    trust: Option<Trust>,
    algorithms: WebPkiSupportedAlgorithms,
}

/// A certificate that is itself listed needs no signer. All else is checked as for any other.
fn check_listed(certificate: &CertificateDer<'_>, now: UnixTime) -> Result<(), CertificateError> {
    let fields = fields(certificate).map_err(|_| CertificateError::BadEncoding)?;
    let usage = fields.get::<ExtendedKeyUsage>();
    let usage = usage.map_err(|_| CertificateError::BadEncoding)?;
    let serves = |purpose| [ID_KP_SERVER_AUTH, ANY_EXTENDED_KEY_USAGE].contains(purpose);
    if now.as_secs() < fields.validity.not_before.to_unix_duration().as_secs() {
        Err(CertificateError::NotValidYet)
    } else if now.as_secs() > fields.validity.not_after.to_unix_duration().as_secs() {
        Err(CertificateError::Expired)
    } else if usage
        .as_ref()
        .is_some_and(|(_, it)| !it.0.iter().any(serves))
    {
        Err(CertificateError::InvalidPurpose)
    } else {
        Ok(())
    }
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        if let Some(Trust { listed, signers }) = &self.trust {
            let (parsed, all) = (
                ParsedCertificate::try_from(certificate)?,
                self.algorithms.all,
            );
            if listed.contains(certificate) {
                check_listed(certificate, now)?;
            } else {
                verify_server_cert_signed_by_trust_anchor(
                    &parsed,
                    signers,
                    intermediates,
                    now,
                    all,
                )?;
            }
            verify_server_name(&parsed, name)?;
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.check_signature(|known| {
            rustls::crypto::verify_tls12_signature(message, certificate, signature, known)
        })
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.check_signature(|known| {
            rustls::crypto::verify_tls13_signature(message, certificate, signature, known)
        })
    }

    fn supported_verify_schemes(&self) -> Vec<rustls::SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

impl Verifier {
    /// Where any certificate will do, its signature proves nothing, and rustls cannot read a v1 one.
    fn check_signature(
        &self,
        check: impl FnOnce(&WebPkiSupportedAlgorithms) -> Result<HandshakeSignatureValid, rustls::Error>,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        match self.trust {
            Some(_) => check(&self.algorithms),
            None => Ok(HandshakeSignatureValid::assertion()),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    /// `openssl req -x509 -days 1 -addext subjectAltName=DNS:a`, made at `BEGINNING`.
    const PEM: &str = "-----BEGIN CERTIFICATE-----
MIIBezCCASGgAwIBAgIUN5BfF7shBjz6pPhcnYt0RKu9vzAwCgYIKoZIzj0EAwIw
DDEKMAgGA1UEAwwBYTAeFw0yNjEyMjkwNDQwMzVaFw0yNjEyMzAwNDQwMzVaMAwx
CjAIBgNVBAMMAWEwWTATBgcqhkjOPQIBBggqhkjOPQMBBwNCAATNZPCWCUNmzVMQ
9SLDU2gKQUg5x1SznEB4gHxIgeEss1jcu4ZDuY9Gs7eaps/DsrbIUSKjkjRGC/r7
zYIiQxZzo2EwXzAdBgNVHQ4EFgQUSbnlJpFp87tAw+5Q8u4FXVn+6pkwHwYDVR0j
BBgwFoAUSbnlJpFp87tAw+5Q8u4FXVn+6pkwDwYDVR0TAQH/BAUwAwEB/zAMBgNV
HREEBTADggFhMAoGCCqGSM49BAMCA0gAMEUCIQDMQJ0YrjqpYsWT1+J0ckPIo6iy
HIzTMH50Mz8mXYJvSwIgQE3JQYhodZH+CxU0VNOUBcb9X3NvgdoNrFuSq8vDU8U=
-----END CERTIFICATE-----";
    const BEGINNING: u64 = 1_798_519_235;

    #[test]
    fn a_listed_certificate_is_good_only_between_its_dates() {
        let certificate = &certificates(PEM.as_bytes())[0];
        let at = |time| {
            check_listed(
                certificate,
                UnixTime::since_unix_epoch(Duration::from_secs(time)),
            )
        };
        assert_eq!(at(BEGINNING - 1), Err(CertificateError::NotValidYet));
        assert_eq!([at(BEGINNING), at(BEGINNING + 86_400)], [Ok(()), Ok(())]);
        assert_eq!(at(BEGINNING + 86_401), Err(CertificateError::Expired));
    }
}
