"""The properties of the KCL 3.1 daemon that a user may override, and those that `record` sets itself."""

from typing import NamedTuple


class ValueFormat(NamedTuple):
    pattern: str
    description: str


def _build_choice_format(*choices: str) -> ValueFormat:
    return ValueFormat("|".join(choices), f"{', '.join(choices[:-1])} or {choices[-1]}")


# The daemon reads 0 as "the default", and anything that it cannot convert as 0.
_COUNT = ValueFormat(r"[1-9][0-9]{0,8}", "a whole number from 1 to 999999999")

_NAMES_BY_FORMAT = {
    _COUNT: """
        coordinatorStateReadCapacity coordinatorStateWriteCapacity dampeningPercentage failoverTimeMillis
        fanoutConfig.maxDescribeStreamConsumerRetries fanoutConfig.maxDescribeStreamSummaryRetries
        fanoutConfig.registerStreamConsumerRetries fanoutConfig.retryBackoffMillis gracefulLeaseHandoffTimeoutMillis
        idleTimeBetweenReadsInMillis inMemoryWorkerMetricsCaptureFrequencyMillis initialLeaseTableReadCapacity
        initialLeaseTableWriteCapacity leaseAssignmentIntervalMillis listShardsBackoffTimeInMillis
        logWarningForTaskAfterMillis maxGetRecordsThreadPool maxLeaseRenewalThreads maxLeasesForWorker
        maxLeasesToStealAtOneTime maxListShardsRetryAttempts metricsBufferTimeMillis metricsMaxQueueSize
        millisBehindLatestThresholdForReducedTps noOfPersistedMetricsPerWorkerMetrics parentShardPollIntervalMillis
        reBalanceThresholdPercentage retryGetRecordsInSeconds schedulerInitializationBackoffTimeMillis
        shardSyncIntervalMillis shutdownGraceMillis taskBackoffTimeMillis timeoutInSeconds varianceBalancingFrequency
        workerMetricsReadCapacity workerMetricsReporterFreqInMillis workerMetricsWriteCapacity
    """,
    ValueFormat(r"[1-9][0-9]{0,3}|10000", "a whole number from 1 to 10000"): "maxRecords",
    ValueFormat(r"[0-9]+(\.[0-9]+)?", "a number"): "maxThroughputPerHostKBps workerMetricsEMAAlpha",
    _build_choice_format("true", "false"): """
        allowThroughputOvershoot cleanupLeasesUponShardCompletion coordinatorStateDeletionProtectionEnabled
        coordinatorStatePointInTimeRecoveryEnabled disableWorkerMetrics enablePriorityLeaseAssignment
        ignoreUnexpectedChildShards isGracefulLeaseHandoffEnabled leaseTableDeletionProtectionEnabled
        leaseTablePitrEnabled skipShardSyncAtWorkerInitializationIfLeasesExist validateSequenceNumberBeforeCheckpointing
        workerMetricsDeletionProtectionEnabled workerMetricsPointInTimeRecoveryEnabled
    """,
    _build_choice_format("NONE", "SUMMARY", "DETAILED"): "metricsLevel",
    _build_choice_format("PAY_PER_REQUEST", "PROVISIONED"): "coordinatorStateBillingMode workerMetricsBillingMode",
    _build_choice_format("CLIENT_VERSION_CONFIG_3X", "CLIENT_VERSION_CONFIG_COMPATIBLE_WITH_2X"): "clientVersionConfig",
    ValueFormat(r"P[0-9.DTHMS]+", "a duration such as PT12H"): "staleWorkerMetricsEntryCleanupDuration",
    ValueFormat(r".+", "non-empty text"): """
        coordinatorStateTableName coordinatorStateTags fanoutConfig.consumerArn fanoutConfig.consumerName
        metricsEnabledDimensions processingLanguage workerId workerMetricsTableName workerMetricsTags
    """,
}
OVERRIDABLE_PROPERTIES = {
    name: value_format for value_format, names in _NAMES_BY_FORMAT.items() for name in names.split()
}

_NAMES_BY_ADVICE = {
    "Use --source-stream.": "streamName streamArn",
    "Use --application-name.": "applicationName tableName",
    "Use --from.": "initialPositionInStream initialPositionInStreamExtended",
    "Use --retrieval.": "retrievalMode",
    "Use --region.": "regionName",
    "Use --endpoint-url, or AWS_ENDPOINT_URL_<SERVICE>.": "kinesisEndpoint dynamoDBEndpoint",
    "Use --profile, or any other source of AWS credentials.": """
        AwsCredentialsProvider AWSCredentialsProvider AwsCredentialsProviderDynamoDB AwsCredentialsProviderCloudWatch
    """,
    "Use workerId.": "workerIdentifier",
    "Remove it: recording depends on its value.": """
        executableName callProcessRecordsEvenForEmptyRecordList maxActiveThreads
    """,
}
MANAGED_PROPERTIES = {name: advice for advice, names in _NAMES_BY_ADVICE.items() for name in names.split()}
