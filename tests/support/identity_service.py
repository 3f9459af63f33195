"""A mock of the AWS services that issue credentials, for `serve_http`, and a profile that needs an MFA code."""

import json
from datetime import UTC, datetime, timedelta
from urllib.parse import parse_qsl

MFA_CODE = "123456"
MFA_PROMPT = "Enter MFA code"
MFA_PROFILES = """
[profile user]
aws_access_key_id = AKIAUSER
aws_secret_access_key = secret
[profile work]
source_profile = user
role_arn = arn:aws:iam::123456789012:role/ONCALL
mfa_serial = arn:aws:iam::123456789012:mfa/user
"""


def format_expiry(**duration):
    return f"{datetime.now(UTC) + timedelta(**duration):%Y-%m-%dT%H:%M:%SZ}"


class IdentityService:
    """STS, the SSO portal and AWS Sign-In. An MFA code and a refresh token are each valid once, as at AWS."""

    def __init__(self):
        self.operations = []
        self._unused_secrets = {MFA_CODE, "refresh-token"}

    def handle_request(self, request):
        if request.path.startswith("/federation/credentials"):
            return self._get_role_credentials(request)
        if request.path == "/v1/token":
            return self._create_oauth2_token(request)
        return self._assume_role(dict(parse_qsl(request.body.decode())))

    def _consume_secret(self, secret):
        is_valid = secret in self._unused_secrets
        self._unused_secrets.discard(secret)
        return is_valid

    def _assume_role(self, parameters):
        self.operations.append("AssumeRole")
        if "SerialNumber" in parameters and not self._consume_secret(parameters["TokenCode"]):
            message = "MultiFactorAuthentication failed with invalid MFA one time pass code."
            error = f"<Error><Code>AccessDenied</Code><Message>{message}</Message></Error>"
            return 403, {}, f"<ErrorResponse>{error}</ErrorResponse>".encode()
        credentials = (
            f"<Credentials><AccessKeyId>ASIA{parameters['RoleArn'].rpartition('/')[2]}</AccessKeyId>"
            "<SecretAccessKey>secret</SecretAccessKey><SessionToken>token</SessionToken>"
            f"<Expiration>{format_expiry(seconds=int(parameters.get('DurationSeconds', 3600)))}</Expiration>"
            "</Credentials>"
        )
        return (
            200,
            {},
            f"<AssumeRoleResponse><AssumeRoleResult>{credentials}</AssumeRoleResult></AssumeRoleResponse>".encode(),
        )

    def _get_role_credentials(self, request):
        self.operations.append("GetRoleCredentials")
        if request.headers["x-amz-sso_bearer_token"] != "access-token":
            return 401, {"x-amzn-errortype": "UnauthorizedException"}, b"{}"
        expiration_ms = int((datetime.now(UTC).timestamp() + 3600) * 1000)
        keys = {"accessKeyId": "ASIASSO", "secretAccessKey": "secret", "sessionToken": "token"}
        return 200, {}, json.dumps({"roleCredentials": keys | {"expiration": expiration_ms}}).encode()

    def _create_oauth2_token(self, request):
        self.operations.append("CreateOAuth2Token")
        if not request.headers["DPoP"] or not self._consume_secret(json.loads(request.body)["refreshToken"]):
            return 401, {"x-amzn-errortype": "AccessDeniedException"}, b'{"error": "TOKEN_EXPIRED", "message": ""}'
        keys = {"accessKeyId": "ASIALOGIN", "secretAccessKey": "secret", "sessionToken": "token"}
        token = {"accessToken": keys, "tokenType": "aws_sigv4", "expiresIn": 900, "refreshToken": "rotated-token"}
        return 200, {}, json.dumps(token).encode()
