"""What a user should do about each cause of a failed AWS request."""

lazy from botocore import exceptions

_RENEW_ADVICE = "Renew the AWS credentials (for example with `aws sso login`), and run the command again."
_KEYS_ADVICE = (
    "Check the AWS credentials. AWS_ACCESS_KEY_ID takes precedence over AWS_PROFILE, and an opt-in region must be "
    "enabled for the account."
)
_CLOCK_ADVICE = "Correct this host's clock: AWS rejects a signature that is more than 5 minutes off."
_KMS_ACCESS_ADVICE = (
    "Allow this identity to use the KMS key, in the key policy and in IAM: kms:Decrypt to read, and "
    "kms:GenerateDataKey to write."
)
_KMS_STATE_ADVICE = "Check that the KMS key exists in this region and is enabled."
_IAM_ADVICE = "Grant this command's IAM policy (deploy/iam) to the identity in use."
_ACCESS_DENIED_CODES = {"AccessDenied", "AccessDeniedException", "403"}

_ADVICE_BY_CODE = {
    "ExpiredToken": _RENEW_ADVICE,
    "ExpiredTokenException": _RENEW_ADVICE,
    "TokenRefreshRequired": _RENEW_ADVICE,
    "InvalidAccessKeyId": _KEYS_ADVICE,
    "InvalidClientTokenId": _KEYS_ADVICE,
    "InvalidSignatureException": _KEYS_ADVICE,
    "InvalidToken": _KEYS_ADVICE,
    "SignatureDoesNotMatch": _KEYS_ADVICE,
    "UnrecognizedClientException": _KEYS_ADVICE,
    "RequestExpired": _CLOCK_ADVICE,
    "RequestTimeTooSkewed": _CLOCK_ADVICE,
    "KMSAccessDeniedException": _KMS_ACCESS_ADVICE,
    "KMSDisabledException": _KMS_STATE_ADVICE,
    "KMSInvalidStateException": _KMS_STATE_ADVICE,
    "KMSNotFoundException": _KMS_STATE_ADVICE,
    "KMS.DisabledException": _KMS_STATE_ADVICE,
    "KMS.KMSInvalidStateException": _KMS_STATE_ADVICE,
    "KMS.NotFoundException": _KMS_STATE_ADVICE,
    "AuthorizationHeaderMalformed": "Check --region and any endpoint override.",
    "PermanentRedirect": "Check --region and any endpoint override.",
    "NotImplemented": "The endpoint lacks an S3 feature that kinesis-vcr needs, such as conditional writes.",
}
# AWS names the kind of policy that denied a request. No IAM grant overrides one of these.
_DENYING_POLICY_KINDS = (
    "service control policy",
    "resource control policy",
    "VPC endpoint policy",
    "permissions boundary",
    "session policy",
)


def get_service_advice(error: exceptions.ClientError, code: str) -> str:
    """Return advice for a service's error response with this `code`, or '' if its own message is all there is."""
    message = str(error)
    if "Signature expired" in message or "Signature not yet current" in message:
        return _CLOCK_ADVICE
    if code == "400" and error.operation_name == "HeadObject":  # the response has no body to name the cause
        return "Check that the AWS credentials have not expired, and that --region is right."
    if code not in _ACCESS_DENIED_CODES:
        return _ADVICE_BY_CODE.get(code, "")
    for policy_kind in _DENYING_POLICY_KINDS:
        if policy_kind in message:
            return f"The {policy_kind} must allow it: a further IAM grant would not help."
    if "kms:" in message:
        return _KMS_ACCESS_ADVICE
    if "MultiFactorAuthentication" in message:
        return "Check the profile's mfa_serial, and enter a new code: each code works only once."
    if error.operation_name.startswith("AssumeRole"):
        return "The role's trust policy must allow this identity, and the identity needs sts:AssumeRole on the role."
    return _get_policy_advice(message, error.operation_name)


def get_connection_advice(error: BaseException) -> str:
    """Return advice for a request that got no response, or '' if `error` is of another kind."""
    if is_certificate_error(error):
        return "For a private CA or a TLS-inspecting proxy, set AWS_CA_BUNDLE to the PEM file of its certificate."
    if isinstance(error, exceptions.ProxyConnectionError):
        return "Check HTTPS_PROXY, HTTP_PROXY and NO_PROXY, and that the proxy allows this host."
    if isinstance(error, exceptions.ConnectionError | exceptions.HTTPClientError):
        return "Check the network, the region and any endpoint override."
    return ""


def get_profile_advice(error: BaseException) -> str:
    """Return advice for a profile that yields no credentials, or '' if `error` is of another kind."""
    if isinstance(error, exceptions.ProfileNotFound):
        return "Check --profile and AWS_PROFILE."
    if isinstance(error, exceptions.SSOTokenLoadError | exceptions.TokenRetrievalError):
        return "Run `aws sso login` with this profile."
    return ""


def is_certificate_error(error: BaseException) -> bool:
    """Return whether the server's certificate was rejected or the CA bundle is unusable."""
    # botocore and urllib3 wrap the ssl module's exception, but keep its text.
    reasons = "CERTIFICATE_VERIFY_FAILED", "[X509", "doesn't match"
    return isinstance(error, exceptions.BotoCoreError) and any(reason in str(error) for reason in reasons)


def _get_policy_advice(message: str, operation_name: str) -> str:
    if "explicit deny" in message:
        if operation_name == "PutObject" and "resource-based" in message:
            return "If the bucket policy requires an encryption header, pass --sse, and --sse-kms-key-id for its key."
        return "Change the policy that denies it: a further IAM grant would not help."
    if "no resource-based policy" in message:
        return "The resource is in another account, whose resource policy must allow this identity too."
    if "no identity-based policy" in message or "Object" not in operation_name:
        return _IAM_ADVICE
    # S3 gives no reason to a caller from outside the bucket owner's organization.
    advice = f"{_IAM_ADVICE} For a Requester Pays bucket, pass --request-payer."
    if operation_name == "PutObject":
        advice += " If the bucket policy requires an encryption header, pass --sse."
    return advice
